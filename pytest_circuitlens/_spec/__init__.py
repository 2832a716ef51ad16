"""Plain immutable data: what a claim says and what measuring it gave. Nothing here imports torch."""

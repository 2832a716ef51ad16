"""Claims about how GPT-2 carries sentiment: a direction, some neurons and some dictionary features."""

"""Models, and the runs that metrics ask for."""

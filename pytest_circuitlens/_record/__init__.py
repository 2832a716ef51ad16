"""The results record: what a run stores, and every report is drawn from."""

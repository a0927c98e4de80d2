"""`ritorno check`: what a job would run into, found by trying it on a sample of its data."""

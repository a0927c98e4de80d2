"""Training, evaluation and forwarding, from typed options."""

"""What each head attends to."""

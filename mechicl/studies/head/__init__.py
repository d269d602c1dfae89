"""What one head reads and writes."""

"""From results to text, figures and the HTML page."""

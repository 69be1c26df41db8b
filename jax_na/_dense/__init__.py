"""Dense attention: its interface and its routes."""

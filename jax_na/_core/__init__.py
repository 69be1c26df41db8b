"""What all operations share. Nothing here knows any one operation."""

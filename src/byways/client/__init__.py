"""What runs in the user's own process. A client needs none of it."""

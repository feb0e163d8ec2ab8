"""What a layout needs, and how fast it will be. It takes no GPU and no weights."""

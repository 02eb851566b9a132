"""What every layer that handles users' files shares: their errors, safe writing, and class lists."""

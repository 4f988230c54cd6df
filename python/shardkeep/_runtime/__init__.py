"""What all calls share: their frame, paths, reports, advice, and hiding credentials."""

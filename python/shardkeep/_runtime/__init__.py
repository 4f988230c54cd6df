"""What all calls share: meeting the other ranks, paths, reports and hiding credentials."""

"""Who holds what, and how it moves: boxes, groups, flat buffers, routes and the schedule."""

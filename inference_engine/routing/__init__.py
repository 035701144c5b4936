"""From a request to its routes, with their reasons. It loads nothing and prints nothing."""

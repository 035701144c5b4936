"""From a request to a runner: the plugins, the routing, the binding and the loader."""

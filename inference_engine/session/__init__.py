"""What an app holds: a session, a pool of them, the tensor contract and the profiler."""

"""The TFLite and Circle formats: reading, editing and cutting a graph."""

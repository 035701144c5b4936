"""Lowers one model onto several backends. It schedules; the backends compute."""

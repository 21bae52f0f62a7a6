"""The parts of scripts/scoreboard.py."""

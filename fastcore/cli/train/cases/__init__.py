"""From a user's folder to a checked and planned `Task`."""

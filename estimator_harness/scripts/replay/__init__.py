"""Records what the calls of a managed script do, and replays them when it resumes."""

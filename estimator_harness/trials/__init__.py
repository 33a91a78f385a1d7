"""The way in for a trial: its request, its model, its validations and its exports."""

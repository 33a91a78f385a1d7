"""What a managed script keeps: its model_dir, its journal and the history of its files."""

"""What every layer speaks of: boxes, views, scores, recipes, and where boxes came from."""

"""The GLM families."""

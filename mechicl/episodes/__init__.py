"""Episodes of eight image-label pairs and a query, and their counterfactuals."""

"""What excites a neuron, a direction or a feature most."""

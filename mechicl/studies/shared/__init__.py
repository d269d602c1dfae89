"""From a model to measurements that know about classes, labels and ranks."""

"""One Classifier, whatever it was loaded from."""

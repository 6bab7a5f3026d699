"""The two papers' own detectors. Each gives its paper's verdict, and says where that fails."""

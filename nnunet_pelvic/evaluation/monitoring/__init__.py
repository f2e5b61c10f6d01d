"""How much clinicians edit the delivered contours, and whether that, the confidence or the scans have drifted."""

"""What a trained model is: its plans, folder, package and profile, and the back ends that run it."""

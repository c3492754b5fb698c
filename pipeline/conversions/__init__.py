"""Changes that a user asks for. Unlike a pass, each is carried out or fails the job."""

"""Shows where the time goes. Nothing here is imported until a timeline or a summary is wanted."""

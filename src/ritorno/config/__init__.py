"""From a user's config file to typed options and objects."""

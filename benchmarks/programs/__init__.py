"""Programs that cases start as processes of their own."""

"""One module for each tab or panel: its layout and its event handlers."""

"""What every layer needs: settings, errors, seeds, storage, devices and the state codec."""

"""An MTP head on the device."""

"""What every floor builds on: settings as pytrees, loops that survive `vmap`, and checks of the machine."""

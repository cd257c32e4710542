"""The public calls, which `rapt` exports. The modules themselves are private."""

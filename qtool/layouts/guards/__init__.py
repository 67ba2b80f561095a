"""Refusing what would be read wrongly, once the producers have claimed what they know."""

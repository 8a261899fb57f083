"""Views for notebooks. Each has an HTML form and a plain-text one."""

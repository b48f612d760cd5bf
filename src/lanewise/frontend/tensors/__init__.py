"""Views of memory, and the loads and stores that go through them."""

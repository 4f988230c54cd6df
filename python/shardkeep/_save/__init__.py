"""SaveOperation: `save` and `async_save`, and the saves that go on in the background."""

"""Images and videos: finding, fetching and decoding them."""

"""The review web app. It displays the results of `scoring`, and stores reviewers' edits in `review/`."""

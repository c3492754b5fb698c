"""One module for each section of the performance page.

Each has `measure(settings) -> Figures`, `present(figures) -> Findings`, and the `PACKAGES` whose versions
matter. `Figures` is stored as JSON between the two.
"""

"""The HTML report: `runs` reads trainings, `figures` picks what to plot, `charts` lays it out, `render` fills it in."""

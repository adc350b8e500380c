// The calibration page's plots. A marker with grades instead of percentages has none.
function createCalibrationPlots({ slides, curve, threshold }) {
  const listPoints = (column, className) =>
    slides.map((slide) => ({ x: slide.reference, y: slide[column], name: slide.name, className }));
  const isChanged = slides.some(({ before, after }) => before !== after);
  const points = [...(isChanged ? listPoints("before", "earlier") : []), ...listPoints("after")];
  const yMax = 1.1 * findMax([1, ...curve.map(([, error]) => error)]);
  const axes = {
    xRange: [0, curve.at(-1)[0]],
    yRange: [0, yMax],
    xLabel: "DAB threshold (optical density)",
    yLabel: "Mean absolute error (points)",
    guides: threshold ? [[threshold, 0, threshold, yMax]] : [],
  };
  return [
    createFigure(createIdentityPlot(points, "Reference (%)", "Score (%)"),
      createBold("Each slide against its reference."), isChanged && " Open: before. Filled: after, cross-validated."),
    createFigure(createLinePlot(axes, [curve]),
      createBold("The error at each threshold,"), " on all cases.", threshold && " The chosen one is dashed."),
  ];
}

data.forEach((plotData, index) => plotData && replaceContent(getElement(`plots-${index}`), createCalibrationPlots(plotData)));

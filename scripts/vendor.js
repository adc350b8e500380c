// Copies the viewer's libraries out of node_modules. The copies are committed, so that pip installs need no Node.js.
import { cpSync } from "node:fs";
import { basename, join } from "node:path";

const ROOT_DIRECTORY = join(import.meta.dirname, "..");
const VENDOR_DIRECTORY = join(ROOT_DIRECTORY, "countihc/viewer/assets/vendor");
const PACKAGE_FILES = {
  leaflet: ["dist/leaflet.js", "dist/leaflet.css", "LICENSE"],
  // This package declares the MIT licence but has no licence file, so its LICENSE is maintained by hand.
  "leaflet-draw": ["dist/leaflet.draw.js"],
};

for (const [packageName, paths] of Object.entries(PACKAGE_FILES)) {
  for (const path of paths) {
    const source = join(ROOT_DIRECTORY, "node_modules", packageName, path);
    cpSync(source, join(VENDOR_DIRECTORY, packageName, basename(path)));
  }
}

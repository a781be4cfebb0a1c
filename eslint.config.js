import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["**/target", ".venv"] },
  js.configs.recommended,
  { files: ["crates/game-server/web/**"], languageOptions: { globals: globals.browser } },
  { files: ["tests/**"], languageOptions: { globals: globals.node } },
];

// The places and things in these are made up, so that no model can know the answers by heart.

/** @type {{name: string, text: string, question: string, response: string}[]} */
export const EXAMPLES = [
  {
    name: "A lighthouse",
    text: `The lighthouse at Harrow Point stands on a granite ledge at the mouth of the Senn estuary. It was first lit in 1874, after three colliers were wrecked there in a single winter. The tower is 41 metres tall, and its light can be seen from 22 nautical miles away.

For its first fifty years the lamp burned paraffin, which the keepers carried up 176 steps every evening. Electricity reached the point in 1926. The last keepers left in 1991, when the light was automated.

A storm in February 2014 tore away the footbridge and flooded the engine room. The station was closed to visitors for three years, because the only path to the tower was no longer safe. Repairs cost £2.3 million, most of it raised by the harbour trust.

The keepers' cottages now hold a small museum, which is open from April to October.`,
    question: "Why was the station closed to visitors, and for how long?",
    response:
      "A storm in February 2014 tore away the footbridge, so the station was closed for three years. The national lottery paid for the repairs, and it reopened with a new café in 2019.",
  },
  {
    name: "A warranty",
    text: `Limited warranty for the Tern K2 kettle

The kettle is covered against faults in materials and workmanship for 30 months from the date of purchase. The power base and its cord are covered for 12 months. The limescale filter is a consumable, and is not covered.

To make a claim, send the kettle with its receipt to the service centre. We pay for postage both ways. A faulty kettle is repaired or replaced within 14 working days.

The warranty does not apply to commercial use, or to damage from boiling anything other than water.`,
    question: "How long is the power base covered?",
    response: "The power base is covered for 12 months. You can extend this to five years by registering online.",
  },
  {
    name: "A news story",
    text: `Millbrook's open-air pool will reopen in June, 27 years after it was drained. The town council voted on Tuesday, by eleven votes to four, to spend £1.8 million on its restoration.

The pool was built in 1936, and closed in 1998 after a crack opened in its deep end. A residents' group has campaigned for it ever since, and last year gathered 9,000 signatures.

The water will be heated with waste heat from a nearby data centre. Opponents said that the money should have gone to the town's library, whose roof leaks. Tickets will cost £4 for adults, and children will swim free.`,
    question: "",
    response:
      "Millbrook's open-air pool will reopen in June after a £1.8 million restoration. The council's vote was unanimous, and the water will be heated by solar panels.",
  },
];

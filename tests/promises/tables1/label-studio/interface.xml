<View>
  <Image name="image" value="$image" zoom="true" />
  <BrushLabels name="labels" toName="image">
    <Label value="ground" background="#0072b2" />
    <Label value="pond" background="#e69f00" />
    <Label value="hedge" background="#00ffcc" />
  </BrushLabels>
</View>